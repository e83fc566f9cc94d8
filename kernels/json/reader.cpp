#include "reader.h"

#include <algorithm>
#include <cmath>

#include "parse_number.h"

namespace rnnserve::json {
namespace {

constexpr size_t kMaxDepth = 32, kMaxKeys = 1024, kMaxQuotedBytes = 40, kMaxKeyBytes = 256;
constexpr size_t kEnvelopeBytes = 1 << 20, kEnvelopeBytesAnItem = 32;
constexpr double kFloatOverflow = 0x1.ffffffp127;  // halfway from the largest float32 to 2^128

// Enough unescaping to compare with a spec's keys, which hold no control characters. pydantic checks the escapes.
std::string unescape(std::string_view raw) {
  std::string key;
  const auto hex_at = [&](size_t at) { return uint32_t(std::strtoul(std::string(raw.substr(std::min(at, raw.size()), 4)).c_str(), nullptr, 16)); };
  for (size_t at = 0; at < raw.size() && key.size() < kMaxKeyBytes; ++at) {
    if (raw[at] != '\\') {
      key += raw[at];
    } else if (raw[++at] != 'u') {
      key += raw[at] == '"' || raw[at] == '\\' || raw[at] == '/' ? raw[at] : '\n';
    } else {
      uint32_t code = hex_at(at + 1);
      at += 4;
      if (code >> 10 == 0x36) code = 0x10000 + ((code & 0x3ff) << 10 | (hex_at(at + 3) & 0x3ff)), at += 6;
      const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);  // UTF-8's continuation bytes
      key += char(more ? 0xff80 >> more | code >> 6 * more : code);
      for (int left = more - 1; left >= 0; --left) key += char(0x80 | (code >> 6 * left & 0x3f));
    }
  }
  return key;
}

class Reader {
 public:
  Reader(std::string_view text, const std::vector<ArraySpec>& specs, size_t max_items)
      : begin_(text.data()), at_(begin_), end_(begin_ + text.size()), specs_(specs), items_left_(max_items),
        max_envelope_(kEnvelopeBytes + kEnvelopeBytesAnItem * std::min(max_items, text.size())) {
    path_.reserve(8);
    document_.envelope.reserve(256), document_.arrays.reserve(4);
  }

  Document read() {
    take("\xef\xbb\xbf");  // a byte order mark
    copy_value();
    skip_space();
    if (at_ != end_) fail("syntax");
    if (document_.envelope.size() <= kMaxFormBytes) document_.form.append(document_.envelope, in_form_);
    else document_.form.clear();
    return std::move(document_);
  }

 private:
  [[noreturn]] void fail(const char* problem, const char* from = nullptr, size_t length = 0, size_t expected = 0) const {
    const char* const start = from ? from : at_;
    const size_t quoted = std::min<size_t>((from ? at_ : end_) - start, kMaxQuotedBytes);
    throw Fault{problem, size_t(start - begin_), path_, std::string(start, quoted), length, expected};
  }

  // Where a value or a key should start.
  [[noreturn]] void fail_to_start() const {
    const size_t before = std::string_view(begin_, at_ - begin_).find_last_not_of(" \n\r\t");
    const bool trailing = (next() == ']' || next() == '}') && before != std::string_view::npos && begin_[before] == ',';
    if (trailing) fail("trailing_comma", begin_ + before);
    fail("syntax");
  }

  // A value of the wrong kind is only that if it is well formed.
  [[noreturn]] void reject_value(const char* problem) {
    const char* const start = at_;
    if (next() != '[' && next() != '{') skip_scalar();
    else ++at_;
    fail(problem, start);
  }

  char next() const { return at_ < end_ ? *at_ : '\0'; }

  void skip_space() {
    while (at_ < end_ && *at_ <= ' ' && (*at_ == ' ' || *at_ == '\n' || *at_ == '\r' || *at_ == '\t')) ++at_;
  }

  bool take(std::string_view word) {
    if (std::string_view(at_, end_ - at_).substr(0, word.size()) != word) return false;
    at_ += word.size();
    return true;
  }

  bool take(char letter) {
    skip_space();
    if (next() != letter) return false;
    ++at_;
    return true;
  }

  void count_item() {
    if (items_left_-- == 0) fail("too_many");
  }

  void enter(Path::value_type place) {
    if (path_.size() == kMaxDepth) fail("too_deep");
    path_.push_back(std::move(place));
  }

  // After an opening bracket: calls item(index) at the start of each item, and returns how many there were.
  template <class Item>
  size_t each_item(char closer, Item item) {
    size_t count = 0;
    if (take(closer)) return 0;
    do {
      skip_space();
      item(count++);
    } while (take(','));
    if (!take(closer)) fail("syntax");
    return count;
  }

  std::string_view skip_string() {
    const char* const start = at_;
    if (!take("\"")) fail_to_start();
    for (; next() != '"'; at_ += *at_ == '\\' && at_ + 1 < end_ ? 2 : 1) {
      if (static_cast<unsigned char>(next()) < ' ') fail("syntax");
    }
    return {start, size_t(++at_ - start)};
  }

  // NaN and Infinity are no JSON, but Python writes them, so they pass here to be refused by name.
  void skip_scalar() {
    double ignored;
    if (next() == '"') {
      skip_string();
    } else if (const char* const after = parse_number(at_, end_, ignored)) {
      at_ = after;
    } else if (!(take("null") || take("true") || take("false") || take("NaN") || take("Infinity") || take("-Infinity"))) {
      fail_to_start();
    }
  }

  const ArraySpec* spec_here() const {
    const auto matches = [](const std::string& wanted, const Path::value_type& place) {
      const std::string* const key = std::get_if<std::string>(&place);
      return key ? *key == wanted && wanted != "*" : wanted == "*";
    };
    for (const ArraySpec& spec : specs_) {
      if (std::equal(spec.path.begin(), spec.path.end(), path_.begin(), path_.end(), matches)) return &spec;
    }
    return nullptr;
  }

  void copy_value() {
    std::string& envelope = document_.envelope;
    count_item();
    skip_space();
    const char* const start = at_;
    const ArraySpec* const spec = next() == 'n' ? nullptr : spec_here();
    if (spec && spec->holds == Holds::skipped) {
      skip_value(path_.size());
      envelope += "null";
    } else if (spec && spec->holds != Holds::counter) {
      envelope += std::to_string(document_.arrays.size());
      read_array(*spec, document_.arrays.emplace_back());
    } else if (take('{') || take('[')) {
      const bool object = *start == '{';
      envelope += *start;
      each_item(object ? '}' : ']', [&](size_t index) {
        if (index) envelope += ',';
        if (object && index == kMaxKeys) fail("too_many");  // each unknown one costs pydantic an error
        object ? enter(copy_key()) : enter(index);
        copy_value();
        path_.pop_back();
      });
      envelope += at_[-1];
    } else {
      skip_scalar();
      const std::string_view text(start, at_ - start);
      copy_text(text);
      if (spec && text.size() <= 15 && text[0] != '0' && skip_digits(start, at_) == at_) take_counter(text);
    }
  }

  // `digits` are the last of the envelope.
  void take_counter(std::string_view digits) {
    int64_t& counter = document_.counters.emplace_back();
    for (const char digit : digits) counter = 10 * counter + (digit - '0');
    const std::string& envelope = document_.envelope;
    document_.form.append(envelope, in_form_, envelope.size() - digits.size() - in_form_) += '#';
    in_form_ = envelope.size();
  }

  void skip_value(size_t depth) {
    if (depth == kMaxDepth) fail("too_deep");
    const bool object = take('{');
    if (!object && !take('[')) return skip_scalar();
    each_item(object ? '}' : ']', [&](size_t) {
      if (object && (skip_string(), !take(':'))) fail("syntax");
      skip_value(depth + 1);
    });
  }

  // Python makes several copies of the envelope, at up to four bytes a letter.
  void copy_text(std::string_view text) {
    if (document_.envelope.size() + text.size() > max_envelope_) fail("too_long");
    document_.envelope += text;
  }

  std::string copy_key() {
    const std::string_view quoted = skip_string();
    if (!take(':')) fail("syntax");
    copy_text(quoted);
    document_.envelope += ':';
    return unescape(quoted.substr(1, quoted.size() - 2));
  }

  void read_array(const ArraySpec& spec, Array& array) {
    int rank = spec.rank;
    if (rank == 0) {
      const char* const start = at_;
      while (size_t(rank) <= kMaxDepth && take('[')) ++rank;
      at_ = start;
      rank = std::max(rank, 1);
      array.lengths.assign(rank, -1);
    }
    read_list(spec, array, 0, rank);
  }

  size_t read_list(const ArraySpec& spec, Array& array, int level, int rank) {
    const char* const start = at_;
    if (!take('[')) reject_value("not_list");
    const bool innermost = level + 1 == rank;
    size_t length;
    if (innermost) {
      length = spec.holds == Holds::doubles ? read_numbers(array.doubles) : read_numbers(array.floats);
    } else {
      const bool record = level == 0 && spec.rank > (spec.width ? 2 : 1);
      enter(size_t(0));
      length = each_item(']', [&](size_t index) {
        path_.back() = index;
        const int64_t items = record && spec.null_rows && take("null") ? -1 : read_list(spec, array, level + 1, rank);
        if (record) count_item(), array.lengths.push_back(items);
      });
      path_.pop_back();
    }
    if (spec.rank == 0 && array.lengths[level] < 0) array.lengths[level] = length;
    const size_t expected = spec.rank == 0 ? array.lengths[level] : innermost && spec.width ? spec.width : length;
    if (length != expected) fail("wrong_length", start, length, expected);
    return length;
  }

  template <class Number>
  size_t read_numbers(std::vector<Number>& values) {
    if (values.empty()) values.reserve(std::min<size_t>(256, (end_ - at_) / 2));
    return each_item(']', [&](size_t index) {
      double value;
      const char* const after = parse_number(at_, end_, value);
      if (!after || std::fabs(value) >= kFloatOverflow) {
        path_.push_back(index);
        reject_value(after ? "out_of_range" : "not_number");
      }
      at_ = after;
      values.push_back(Number(value));
    });
  }

  const char *const begin_, *at_, *const end_;
  const std::vector<ArraySpec>& specs_;
  size_t items_left_, in_form_ = 0;  // of the envelope's bytes
  const size_t max_envelope_;
  Path path_;
  Document document_;
};

}  // namespace

Document read(std::string_view text, const std::vector<ArraySpec>& specs, size_t max_items) {
  return Reader(text, specs, max_items).read();
}

}  // namespace rnnserve::json

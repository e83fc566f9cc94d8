#include "../python.h"
void rnnserve::bind_json(nb::module_&) {}

apiVersion: v1
kind: Service
metadata:
  name: rnnserve
spec:
  selector:
    app.kubernetes.io/name: rnnserve
  ports:
    - name: http
      port: 8000
      targetPort: http

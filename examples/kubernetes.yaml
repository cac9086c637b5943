# Two engines that share their KV through one LMCache server. This has not run on a cluster: see docs/deploy.md.
#
#   kubectl create secret generic asyncllm \
#     --from-literal=api-key="$(openssl rand -hex 16)" --from-literal=kv-secret="$(openssl rand -hex 32)"
#   kubectl apply -f examples/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: asyncllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: asyncllm}
  template:
    metadata:
      labels: {app: asyncllm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # Otherwise the Services below become variables such as LMCACHE_PORT, which look like settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90  # the pause, the shutdown timeout and the flush of KV, with some to spare
      securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: asyncllm
          image: registry.example/asyncllm:0.1.0  # build it from the Dockerfile, and push it to a registry of yours
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --kv-store=lmcache://lmcache:5555
            - --shutdown-timeout=60
            - --log-format=json
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: asyncllm, key: api-key}}
            - name: ASYNCLLM_KV_SECRET  # LMCache has no authentication, so what it holds is encrypted
              valueFrom: {secretKeyRef: {name: asyncllm, key: kv-secret}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "2", memory: 4Gi}  # the threads and the KV pool are sized from these
          startupProbe:  # the port opens when the model is ready
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # requests still arrive until every proxy has learnt that the pod is going
              exec: {command: [sleep, "5"]}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: asyncllm
spec:
  selector: {app: asyncllm}
  sessionAffinity: ClientIP  # a stored response stays in the pod that made it
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lmcache
spec:
  replicas: 1  # a second server would hold other chunks
  selector:
    matchLabels: {app: lmcache}
  template:
    metadata:
      labels: {app: lmcache}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: lmcache
          image: lmcache/standalone:v0.5.7  # any image with LMCache 0.5.7 or later
          command: [lmcache, server]
          args:
            - --host=0.0.0.0
            - --port=5555
            - --http-host=127.0.0.1
            - --l1-size-gb=4
            - --eviction-policy=LRU
            - --supported-transfer-mode=auto  # the default mode serves only engines that share its memory
          env:
            - {name: LMCACHE_TRACK_USAGE, value: "false"}
            - {name: DO_NOT_TRACK, value: "1"}
          ports:
            - {name: zmq, containerPort: 5555}
          resources:
            requests: {cpu: "1"}
            limits: {memory: 6Gi}
          readinessProbe:
            tcpSocket: {port: zmq}
          securityContext: {allowPrivilegeEscalation: false}
---
apiVersion: v1
kind: Service
metadata:
  name: lmcache
spec:
  selector: {app: lmcache}
  ports:
    - {name: zmq, port: 5555, targetPort: zmq}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lmcache
spec:
  podSelector:
    matchLabels: {app: lmcache}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: asyncllm}
      ports:
        - {port: 5555}

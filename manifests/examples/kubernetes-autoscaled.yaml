# H100 nodes that come and go. An autoscaler of yours, such as KEDA, scales the Deployment `qwen-h100`.
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: qwen-8b}
spec:
  model: Qwen/Qwen3-8B
  engine:
    image: vllm/vllm-openai:v0.27.1
  args: {max-model-len: 16384}
  startTimeout: 20m
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: cloud}
spec:
  kubernetes:
    namespace: llm
    nodeSelector: {pool: h100}
    nodesOnDemand: true
  hardware: h100
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: qwen}
spec:
  profile: qwen-8b
  pool: cloud
  replicas: external
  pod:
    cpu: 8
    memory: 48Gi
    annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    patch:
      spec:
        runtimeClassName: nvidia
        containers:
          - name: engine
            resources: {requests: {ephemeral-storage: 20Gi}}
  rollout: {maxUnavailable: 25%}

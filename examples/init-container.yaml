apiVersion: v1
kind: Pod
metadata:
  name: llm
spec:
  initContainers:
    # The server's own image, GPU and volumes, so that the doctor sees what the server will.
    - name: llmdoctor
      image: &image vllm/vllm-openai:v0.11.0
      command: [/llmdoctor/bin/llmdoctor, check, --depth, probe, --engine, vllm, --]
      args: &arguments [--model, Qwen/Qwen3-8B, --max-model-len, 16k]
      terminationMessagePolicy: FallbackToLogsOnError
      resources: &gpu
        limits:
          nvidia.com/gpu: 1
      volumeMounts:
        - {name: llmdoctor, mountPath: /llmdoctor, readOnly: true}
        - {name: shm, mountPath: /dev/shm}
  containers:
    - name: server
      image: *image
      args: *arguments
      resources: *gpu
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - {name: llmdoctor, persistentVolumeClaim: {claimName: llmdoctor-bundle}}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}

# For a chart's templates folder. It asks for no GPU, so it runs while the old server still holds them all.
apiVersion: batch/v1
kind: Job
metadata:
  name: "{{ .Release.Name }}-llmdoctor"
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: llmdoctor
          image: "{{ .Values.image }}"
          command: [/llmdoctor/bin/llmdoctor, check, --machine, /snapshot/prod.json, --engine, vllm, --]
          args: [--model, "{{ .Values.model }}"]
          volumeMounts:
            - {name: llmdoctor, mountPath: /llmdoctor, readOnly: true}
            - {name: snapshot, mountPath: /snapshot}
      volumes:
        - {name: llmdoctor, persistentVolumeClaim: {claimName: llmdoctor-bundle}}
        # kubectl create configmap llmdoctor-snapshot --from-file prod.json
        - {name: snapshot, configMap: {name: llmdoctor-snapshot}}

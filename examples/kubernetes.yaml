# One run on two pods, with no operator. Put in your own image, which holds torchcrew[examples] and
# this folder, and a claim on storage that all pods can write to. Then:
#
#     kubectl create secret generic digits --from-literal=key="$(openssl rand -hex 32)"
#     kubectl apply -f examples/kubernetes.yaml
#     kubectl logs -f -l job-name=digits
#
# For more pods, change completions, parallelism and --nnodes together.

# It gives each pod the name digits-INDEX.digits.
apiVersion: v1
kind: Service
metadata:
  name: digits
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: digits
---
apiVersion: batch/v1
kind: Job
metadata:
  name: digits
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A run that fails ends every pod, and each counts here. New ones resume from the checkpoint.
  backoffLimit: 6
  template:
    spec:
      subdomain: digits
      restartPolicy: Never
      terminationGracePeriodSeconds: 40 # The ranks get 30 s to save.
      containers:
        - name: train
          image: example.com/you/digits:latest
          command:
            - torchcrew
            - launch
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=digits-0.digits
            - --master-port=29500
            - examples/digits.py
            - --out=/runs/digits
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TORCHCREW_KEY
              valueFrom:
                secretKeyRef: {name: digits, key: key}
          resources:
            limits: {cpu: "2", memory: 4Gi} # With nvidia.com/gpu: 8, each pod has eight ranks.
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shm, mountPath: /dev/shm} # The default of 64 MB is too small for loaders.
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: runs}
        - name: shm
          emptyDir: {medium: Memory}

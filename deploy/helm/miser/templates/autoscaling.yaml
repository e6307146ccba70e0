{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if lt (int .maxReplicas) (int $.Values.workers.replicas) }}
{{- fail "autoscaling.maxReplicas is below the floor, workers.replicas" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "miser.metadata" (list $ "workers") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "miser.name" $ }}-workers
  minReplicaCount: {{ $.Values.workers.replicas }}
  maxReplicaCount: {{ .maxReplicas }}
  pollingInterval: {{ .pollSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ include "miser.name" $ }}-workers # KEDA's prefix could make it too long
      behavior:
        scaleDown: # KEDA's own cooldownPeriod applies only to scaling to zero
          stabilizationWindowSeconds: {{ .cooldownSeconds }}
          policies:
            - {type: Pods, value: 1, periodSeconds: 60}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling needs autoscaling.prometheusUrl" .prometheusUrl | quote }}
        query: sum(vllm:num_requests_waiting{fleet="{{ include "miser.fleet" $ }}",role="workers"})
        threshold: {{ quote .queuePerWorker }}
        ignoreNullValues: "false" # no data is not an empty queue
{{- end }}
{{- end }}

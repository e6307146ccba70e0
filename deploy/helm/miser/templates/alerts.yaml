{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $fleet := include "miser.fleet" $ }}
{{- $gateway := printf "fleet=%q,role=\"gateway\"" $fleet }}
{{- $workers := printf "fleet=%q,role=\"workers\"" $fleet }}
{{- $labels := printf "namespace: %q, fleet: %q" $.Release.Namespace $fleet }}
{{- $model := "{{ $labels.model }}" }}
{{- $share := "{{ $value | humanizePercentage }}" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "miser.metadata" (list $ "alerts" $.Values.monitoring.labels) | nindent 2 }}
spec:
  groups:
    - name: miser
      rules:
        - alert: MiserGatewayDown
          expr: absent(up{ {{- $gateway }}} == 1)
          for: 2m
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: No gateway answers Prometheus.
        {{- range $.Values.models }}
        - alert: MiserModelDown
          expr: absent(miser_upstream_up{ {{- $gateway }},model={{ quote .name }}} == 1)
          for: 2m
          labels: {severity: critical, model: {{ quote .name }}, {{ $labels }}}
          annotations:
            summary: No gateway has a healthy worker for {{ .name }}.
        {{- end }}
        - alert: MiserErrors
          expr: >-
            sum by (model) (rate(miser_requests_total{ {{- $gateway }},outcome=~"failed|timeout"}[5m]))
            / sum by (model) (rate(miser_requests_total{ {{- $gateway }},outcome!~"cancelled|invalid"}[5m]))
            > {{ .errorShare }}
          for: 5m
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: "{{ $share }} of the requests to {{ $model }} fail or time out."
        - alert: MiserRefusals
          expr: >-
            sum by (model) (rate(miser_requests_total{ {{- $gateway }},outcome="refused"}[5m]))
            / sum by (model) (rate(miser_requests_total{ {{- $gateway }},outcome!~"cancelled|invalid"}[5m]))
            > {{ .refusalShare }}
          for: 10m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: "{{ $share }} of the requests to {{ $model }} are refused as overload."
        - alert: MiserSlowFirstToken
          expr: >-
            histogram_quantile(0.95, sum by (model, le) (rate(miser_time_to_first_token_seconds_bucket{ {{- $gateway }}}[5m])))
            > {{ .firstTokenSeconds }}
          for: 10m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: "Over 5% of the first tokens of {{ $model }} take more than {{ .firstTokenSeconds }} s."
        - alert: MiserWorkersBelowFloor
          expr: (sum(up{ {{- $workers }}}) or vector(0)) < {{ $.Values.workers.replicas }}
          for: 15m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Fewer than {{ $.Values.workers.replicas }} workers answer Prometheus.
        - alert: MiserQueueLong
          expr: >-
            avg(sum by (instance) (avg_over_time(vllm:num_requests_waiting{ {{- $workers }}}[2m])))
            > {{ $.Values.autoscaling.queuePerWorker }}
          for: 15m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Requests keep queueing, and more workers have not come or not helped.
        - alert: MiserKvCacheFull
          expr: avg_over_time(vllm:kv_cache_usage_perc{ {{- $workers }}}[2m]) > 0.9
          for: 15m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: "The KV cache of {{ "{{ $labels.instance }}" }} is {{ $share }} full."
{{- end }}
{{- end }}

# Envoy in front of several gpulb hosts that have `load_reports: true`. Put your hosts under `lb_endpoints`;
# a name with many addresses, such as a headless Service's, counts as that many hosts.
#   envoy -c envoy.yaml
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 8080}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: gpulb
                use_remote_address: true
                # A request may wait in gpulb's queue, or for a model to load.
                stream_idle_timeout: 900s
                upgrade_configs: [{upgrade_type: websocket}]
                route_config:
                  virtual_hosts:
                    - name: gpulb
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          # Envoy's default of 15 s would cut a stream of tokens.
                          route: {cluster: gpulb, timeout: 0s}
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: gpulb
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      load_assignment:
        cluster_name: gpulb
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: gpu1.example, port_value: 8000}}}
              - endpoint: {address: {socket_address: {address: gpu2.example, port_value: 8000}}}
      load_balancing_policy:
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.client_side_weighted_round_robin
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin
                blackout_period: 2s
      health_checks:
        - http_health_check: {path: /_gpulb/readyz}
          interval: 2s
          no_traffic_interval: 2s
          timeout: 2s
          healthy_threshold: 1
          unhealthy_threshold: 2
      # gpulb queues requests, and Envoy's default would refuse the 1,025th.
      circuit_breakers: {thresholds: [{max_connections: 100000, max_requests: 100000, max_pending_requests: 100000}]}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # gpulb takes a WebSocket only over HTTP/1.1.
          use_downstream_protocol_config: {http_protocol_options: {}, http2_protocol_options: {}}

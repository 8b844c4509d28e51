# Envoy in front of a model server, traced in the way that cannot harm a request.
#
#   spanloom ext-proc
#   envoy --config-path envoy.yaml
#
# Clients use port 10000, and the model server is on 8080. docs/envoy.md has the other modes.

static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 10000}}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: inference
                # The default of 5 minutes would cut a call that is silent for that long.
                stream_idle_timeout: 0s
                route_config:
                  virtual_hosts:
                    - name: model
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          # The default of 15 s would cut a long generation.
                          route: {cluster: model, timeout: 0s}
                # Both filters send credentials too. Spanloom records none, and needs them to redact
                # them from an upstream's error that echoes one.
                http_filters:
                  # This one gets `traceparent` set, so that the engine's spans hang under Spanloom's.
                  # It is the only one that a request waits for. Leave it out if Envoy traces too.
                  - name: spanloom.context
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: spanloom}
                        initial_metadata: [{key: spanloom-role, value: context}]
                      # Without this, every request gets a 500 while the processor is away.
                      failure_mode_allow: true
                      # How long a request waits for a frozen processor.
                      message_timeout: 0.05s
                      processing_mode: {request_header_mode: SEND, response_header_mode: SKIP}
                      # The processor cannot answer in the model's place, or ask for more.
                      disable_immediate_response: true
                      mutation_rules:
                        disallow_all: true
                        allow_expression: {regex: trace(parent|state)}

                  # This one sends a copy of everything, and waits for nothing.
                  - name: spanloom.observer
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: spanloom}
                      observability_mode: true
                      failure_mode_allow: true
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: STREAMED
                        response_header_mode: SEND
                        response_body_mode: STREAMED
                        # A gRPC response ends with these.
                        response_trailer_mode: SEND
                      request_attributes: [request.id, request.protocol]
                      response_attributes: [upstream.address, xds.cluster_name, response.flags]

                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: model
      load_assignment:
        cluster_name: model
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8080}}}
      circuit_breakers: &room_for_streams
        # The defaults of 1,024 are few for long streams.
        thresholds: [{max_connections: 16384, max_pending_requests: 16384, max_requests: 16384}]

    - name: spanloom
      load_assignment:
        cluster_name: spanloom
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 4401}}}
      circuit_breakers: *room_for_streams
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              # Envoy buffers what a frozen processor does not read, and pauses a request whose buffer
              # is full. This ends that within 2 s.
              connection_keepalive: {interval: 1s, timeout: 1s}

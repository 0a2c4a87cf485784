# Traefik's dynamic configuration. Traefik answers 500 while the limiter is away.
http:
  routers:
    api:
      rule: PathPrefix(`/`)
      middlewares: [limiter]
      service: api
  middlewares:
    limiter:
      forwardAuth:
        address: http://127.0.0.1:8081
        authResponseHeaders: [X-Limiter-Tenant]
  services:
    api:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:9000

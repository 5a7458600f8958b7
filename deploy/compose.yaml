# Three controllers, three etcd members and three hosts on one machine. docs/operations.md says how to run it.
#
# LEASEHAND_IMAGE is built from the Dockerfile here. ETCD_IMAGE is any image with `etcd` on its PATH.

x-leasehand: &leasehand
  image: ${LEASEHAND_IMAGE:-leasehand}
  networks: [fleet]

x-etcd: &etcd
  image: ${ETCD_IMAGE:?name an image that has etcd}
  entrypoint:
    - etcd
    - --data-dir=/data
    - --listen-client-urls=http://0.0.0.0:2379
    - --listen-peer-urls=http://0.0.0.0:2380
    - --initial-cluster=etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380,etcd-3=http://etcd-3:2380
  networks: [store]
  restart: unless-stopped

x-controller: &controller
  <<: *leasehand
  environment:
    LEASEHAND_DIR: /var/lib/leasehand
    LEASEHAND_LISTEN: 0.0.0.0:7410
    LEASEHAND_ETCD: http://etcd-1:2379,http://etcd-2:2379,http://etcd-3:2379
    LEASEHAND_BLOBS: /blobs
  networks: [fleet, store]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  depends_on:
    init: {condition: service_completed_successfully}
    etcd-1: {condition: service_started}
    etcd-2: {condition: service_started}
    etcd-3: {condition: service_started}

x-agent: &agent
  <<: *leasehand
  user: root
  entrypoint: [leasehand-agent, --dir=/var/lib/leasehand-agent, --config=/join/agent.toml]
  environment: &controllers
    LEASEHAND_CONTROLLER: controller-1,controller-2,controller-3
  restart: unless-stopped
  depends_on:
    token: {condition: service_completed_successfully}

services:
  etcd-1:
    <<: *etcd
    command: --name=etcd-1 --advertise-client-urls=http://etcd-1:2379 --initial-advertise-peer-urls=http://etcd-1:2380
    volumes: ["etcd-1:/data"]
  etcd-2:
    <<: *etcd
    command: --name=etcd-2 --advertise-client-urls=http://etcd-2:2379 --initial-advertise-peer-urls=http://etcd-2:2380
    volumes: ["etcd-2:/data"]
  etcd-3:
    <<: *etcd
    command: --name=etcd-3 --advertise-client-urls=http://etcd-3:2379 --initial-advertise-peer-urls=http://etcd-3:2380
    volumes: ["etcd-3:/data"]

  # Makes the cluster's keys, once. Each controller gets a copy, and the admin's profile goes to a volume of its own.
  init:
    <<: *leasehand
    user: root
    entrypoint: [sh, -ec]
    command:
      - |
        [ ! -e /admin/profile.toml ] || exit 0
        [ -e /copies/1/cluster.toml ] || leasehand init --dir /copies/1
        for copy in /copies/2 /copies/3; do cp -p /copies/1/ca.* /copies/1/cluster.* $$copy; done
        chown -R leasehand: /copies /blobs /admin /join
        chmod 700 /copies/* /blobs /admin /join
        mv /copies/1/admin/* /admin
    volumes:
      - controller-1:/copies/1
      - controller-2:/copies/2
      - controller-3:/copies/3
      - blobs:/blobs
      - admin:/admin
      - join:/join

  controller-1:
    <<: *controller
    command: controller --advertise controller-1:7410
    volumes: ["controller-1:/var/lib/leasehand", "blobs:/blobs"]
  controller-2:
    <<: *controller
    command: controller --advertise controller-2:7410
    volumes: ["controller-2:/var/lib/leasehand", "blobs:/blobs"]
  controller-3:
    <<: *controller
    command: controller --advertise controller-3:7410
    volumes: ["controller-3:/var/lib/leasehand", "blobs:/blobs"]

  # Makes the hosts' join token, once.
  token:
    <<: *leasehand
    environment: &admin
      <<: *controllers
      LEASEHAND_PROFILE: /admin
    entrypoint: [sh, -ec]
    command:
      - |
        for try in $$(seq 30); do
          [ ! -s /join/agent.toml ] || exit 0
          token=$$(leasehand token create --uses 3 --name 'agent-*') || { sleep 1; continue; }
          echo "token = '$$token'" > /join/agent.toml
        done
        [ -s /join/agent.toml ]
    volumes: ["admin:/admin", "join:/join"]
    depends_on: [controller-1, controller-2, controller-3]

  agent-1:
    <<: *agent
    hostname: agent-1
    volumes: ["agent-1:/var/lib/leasehand-agent", "join:/join:ro"]
  agent-2:
    <<: *agent
    hostname: agent-2
    volumes: ["agent-2:/var/lib/leasehand-agent", "join:/join:ro"]
  agent-3:
    <<: *agent
    hostname: agent-3
    volumes: ["agent-3:/var/lib/leasehand-agent", "join:/join:ro"]

  # The command line, as the admin: docker compose run --rm cli hosts
  cli:
    <<: *leasehand
    profiles: [cli]
    environment: *admin
    volumes: ["admin:/admin"]

  # The shared dashboard, at https://localhost:7480: docker compose --profile ui up --detach
  #
  # UI_LOGIN is the link from `issuer show`. UI_DIR holds ui.pem and ui.key, which UI_USER, a name or a uid, must be able
  # to read. The controllers cannot reach a provider, so give the issuer its keys as `jwks`. Give it `ca` too, unless
  # the image has ca-certificates.
  ui:
    <<: *leasehand
    profiles: [ui]
    user: ${UI_USER:-leasehand-ui}
    command: ui --listen 0.0.0.0:7480 --login=${UI_LOGIN:-} --cert /ui/ui.pem --key /ui/ui.key ${UI_FLAGS:-}
    environment: *controllers
    volumes: ["${UI_DIR:-./ui}:/ui:ro"]
    ports: ["${UI_LISTEN:-127.0.0.1:7480}:7480"]
    networks: [fleet, outside]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    depends_on: [controller-1, controller-2, controller-3]

# Only the dashboard has a way out, to its viewers and their provider. Only controllers share a network with etcd, which
# has no TLS here.
networks:
  outside: {}
  fleet: {internal: true}
  store: {internal: true}

volumes:
  etcd-1:
  etcd-2:
  etcd-3:
  controller-1:
  controller-2:
  controller-3:
  agent-1:
  agent-2:
  agent-3:
  blobs:
  admin:
  join:

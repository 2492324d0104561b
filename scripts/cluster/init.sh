#!/bin/bash
# Process 1 of the cluster's namespaces: starts the control plane and one node. Run by `cluster up`.
set -e
. "$(dirname "$0")/env.sh"
cd "$STATE"

start() { "${@:2}" >"log/$1.log" 2>&1 & }
await() {
    local deadline=$((SECONDS + 120))
    until "$@" >/dev/null 2>&1; do
        [ $SECONDS -lt $deadline ] || { echo "timed out: $*"; exit 1; }
        sleep 0.2
    done
}

# Private mounts.
mount -t tmpfs tmpfs /run
touch /run/sirtaki-cluster
for folder in lib log; do mkdir -p var/$folder; mount --bind var/$folder /var/$folder; done
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
for controller in $CONTROLLERS; do mount --mkdir -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller"; done
mount --mkdir -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
# The kubelet writes these settings of the whole machine when it starts, so it gets private files instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p .)
    echo ${setting#*=} >"$file"
    mount --bind "$file" /proc/sys/${setting%=*}
done
# unshare made it private, so it is now shared only with this namespace's children.
mount --make-rshared /

# A network with no link to the machine's own.
hostname node1
ip link set lo up
ip link add cni0 address 02:00:00:00:44:01 type bridge
ip addr add 10.244.0.1/24 dev cni0
ip link set cni0 up
ip route add 10.96.0.0/24 dev cni0

# Throw-away credentials.
certify() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -keyout "$1.key" -out "$1.crt" \
        -subj "${@:2}" 2>/dev/null
}
signed=(-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE)
certify ca /CN=test-ca
certify server /CN=kube-apiserver "${signed[@]}" \
    -addext subjectAltName=IP:127.0.0.1,IP:10.244.0.1,IP:10.96.0.1,DNS:kubernetes.default.svc
certify admin /O=system:masters/CN=admin "${signed[@]}"
openssl ecparam -name prime256v1 -genkey -noout -out sa.key
cat > admin.conf <<E
apiVersion: v1
kind: Config
clusters: [{name: t, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $STATE/ca.crt}}]
users: [{name: t, user: {client-certificate: $STATE/admin.crt, client-key: $STATE/admin.key}}]
contexts: [{name: t, context: {cluster: t, user: t}}]
current-context: t
E
chmod 600 admin.conf

# The control plane.
start etcd etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 \
  --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380 \
  --initial-advertise-peer-urls http://127.0.0.1:2380 --initial-cluster default=http://127.0.0.1:2380
start apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=0.0.0.0 \
  --advertise-address=10.244.0.1 --secure-port=6443 \
  --tls-cert-file=server.crt --tls-private-key-file=server.key --client-ca-file=ca.crt --authorization-mode=RBAC \
  --service-account-key-file=sa.key --service-account-signing-key-file=sa.key \
  --service-account-issuer=https://kubernetes.default.svc \
  --service-cluster-ip-range=10.96.0.0/24 --enable-admission-plugins=OwnerReferencesPermissionEnforcement \
  --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key --kubelet-preferred-address-types=InternalIP
await kubectl get --raw /readyz
start kcm kube-controller-manager --kubeconfig=admin.conf --leader-elect=false --secure-port=0 \
  --service-account-private-key-file=sa.key --root-ca-file=ca.crt --flex-volume-plugin-dir=$STATE/flex \
  --pvclaimbinder-sync-period=1s
start scheduler kube-scheduler --kubeconfig=admin.conf --leader-elect=false --secure-port=0
await kubectl get sa default

# The node.
mkdir -p cni
cat > cni/10-bridge.conflist <<E
{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"bridge","bridge":"cni0","isGateway":true,"ipMasq":false,"hairpinMode":true,
 "ipam":{"type":"host-local","ranges":[[{"subnet":"10.244.0.0/24","gateway":"10.244.0.1"}]],
         "routes":[{"dst":"10.96.0.0/24"}],"dataDir":"/run/cni-ipam"}}]}
E
cat > containerd.toml <<E
version = 2
root = "$STATE/containerd"
state = "/run/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  restrict_oom_score_adj = true  # pods do not start without it where root lacks CAP_SYS_RESOURCE
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "$CLUSTER_HOME/env/lib/cni"
    conf_dir = "$STATE/cni"
E
cat > kubelet.yaml <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}, x509: {clientCAFile: $STATE/ca.crt}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failCgroupV1: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
clusterDNS: [10.244.0.1]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: $STATE/flex
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: "0%", imagefs.available: "0%"}
E
cat > Corefile <<E
.:53 {
  bind 10.244.0.1
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $STATE/admin.conf t
    pods insecure
    ttl 1
  }
}
E
start containerd containerd --config containerd.toml
await ctr version
ctr -n k8s.io images import "$CLUSTER_HOME/pause.tar" >/dev/null
start kubelet kubelet --config=kubelet.yaml --kubeconfig=admin.conf --node-ip=10.244.0.1 --hostname-override=node1
start coredns coredns -conf Corefile
start proxy kube-proxy --kubeconfig=admin.conf --proxy-mode=nftables --cluster-cidr=10.244.0.0/24 \
  --hostname-override=node1 --conntrack-max-per-core=0 --oom-score-adj=0
await kubectl wait --for=condition=Ready node/node1 --timeout=1s
touch ready

# Reaps orphans.
set +e
while :; do sleep 3600 & wait $!; done

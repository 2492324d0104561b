# Where the cluster's programs and state are. Sourced with CLUSTER_HOME set.
export STATE=$CLUSTER_HOME/state
export PATH=$CLUSTER_HOME/env/bin:$CLUSTER_HOME/deb/usr/bin:$CLUSTER_HOME/deb/usr/sbin:$PATH:/usr/sbin
export KUBECONFIG=$STATE/admin.conf KUBECACHEDIR=$STATE/kubectl
export HELM_CACHE_HOME=$STATE/helm HELM_CONFIG_HOME=$STATE/helm HELM_DATA_HOME=$STATE/helm
CONTROLLERS="cpu cpuacct cpuset memory devices freezer blkio pids"

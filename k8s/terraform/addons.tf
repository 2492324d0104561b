# What every pod relies on: addresses, Services, credentials, names and GPUs.

resource "aws_eks_addon" "pod_identity" {
  cluster_name = aws_eks_cluster.this.name
  addon_name   = "eks-pod-identity-agent"
}

resource "aws_eks_addon" "kube_proxy" {
  cluster_name = aws_eks_cluster.this.name
  addon_name   = "kube-proxy"
}

resource "aws_iam_role_policy_attachment" "cni" {
  role       = aws_iam_role.pod["cni"].name
  policy_arn = "${local.arn}:iam::aws:policy/AmazonEKS_CNI_Policy"
}

resource "aws_eks_addon" "cni" {
  cluster_name = aws_eks_cluster.this.name
  addon_name   = "vpc-cni"

  # Without this, a NetworkPolicy is accepted and has no effect.
  configuration_values = jsonencode({ enableNetworkPolicy = "true" })

  depends_on = [
    aws_eks_addon.kube_proxy,
    aws_eks_addon.pod_identity,
    aws_eks_pod_identity_association.this,
    aws_iam_role_policy_attachment.cni,
  ]
}

resource "aws_eks_addon" "coredns" {
  cluster_name = aws_eks_cluster.this.name
  addon_name   = "coredns"

  # An add-on with a Deployment stays degraded until its pods have a node.
  depends_on = [aws_eks_node_group.system]
}

resource "helm_release" "device_plugin" {
  name       = "nvidia-device-plugin"
  namespace  = "kube-system"
  repository = "https://nvidia.github.io/k8s-device-plugin"
  chart      = "nvidia-device-plugin"
  version    = "0.17.4"
  atomic     = true

  values = [yamlencode({
    nodeSelector = aws_eks_node_group.gpu.labels
    tolerations  = [{ key = local.gpu_taint, operator = "Exists", effect = "NoSchedule" }]
  })]
}

# An IAM role for each service account that calls AWS, so that the nodes' role needs none of their rights.

locals {
  service_accounts = merge(
    { cni = { namespace = "kube-system", name = "aws-node" } },
    var.storage == "none" ? {} : { csi = { namespace = "kube-system", name = "${var.storage}-csi-controller-sa" } },
    var.data_bucket == null ? {} : { staging = { namespace = var.namespace, name = "sirtaki-staging" } },
  )
}

resource "aws_iam_role" "pod" {
  for_each = local.service_accounts

  name_prefix = "${var.name}-${each.key}-"

  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { Service = "pods.eks.amazonaws.com" }
      Action    = ["sts:AssumeRole", "sts:TagSession"]
      Condition = {
        StringEquals = {
          "aws:RequestTag/eks-cluster-arn"            = aws_eks_cluster.this.arn
          "aws:RequestTag/kubernetes-namespace"       = each.value.namespace
          "aws:RequestTag/kubernetes-service-account" = each.value.name
        }
      }
    }]
  })
}

resource "aws_eks_pod_identity_association" "this" {
  for_each = local.service_accounts

  cluster_name    = aws_eks_cluster.this.name
  namespace       = each.value.namespace
  service_account = each.value.name
  role_arn        = aws_iam_role.pod[each.key].arn
}

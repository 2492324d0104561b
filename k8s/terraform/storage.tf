# What efs.tf and fsx.tf share: the CSI driver, and the file system's security group.

locals {
  storage_count = var.storage == "none" ? 0 : 1

  csi_actions = {
    efs = ["elasticfilesystem:DescribeAccessPoints", "elasticfilesystem:DescribeFileSystems", "elasticfilesystem:DescribeMountTargets"]
    fsx = ["fsx:DescribeFileSystems"]
  }
}

# The chart's volume is static, so the driver gets none of the rights to create and delete that AWS's
# policies for it hold. Nor, then, can it make a file system that `tofu destroy` does not know of.
resource "aws_iam_role_policy" "csi" {
  count = local.storage_count

  name = "describe-file-systems"
  role = aws_iam_role.pod["csi"].name

  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = local.csi_actions[var.storage], Resource = "*" }]
  })
}

resource "aws_eks_addon" "csi" {
  count = local.storage_count

  cluster_name = aws_eks_cluster.this.name
  addon_name   = "aws-${var.storage}-csi-driver"

  # A pod gets credentials only if its association was there before it.
  depends_on = [aws_eks_addon.coredns, aws_eks_pod_identity_association.this, aws_iam_role_policy.csi]
}

resource "aws_security_group" "storage" {
  count = local.storage_count

  name_prefix = "${var.name}-storage-"
  description = "The shared file system"
  vpc_id      = aws_vpc.this.id
}

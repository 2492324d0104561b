# Two node groups: a small one for the add-ons, and one with GPUs for the jobs.

locals {
  gpu_taint = "nvidia.com/gpu"
}

resource "aws_iam_role" "node" {
  name_prefix = "${var.name}-node-"

  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = "ec2.amazonaws.com" }, Action = "sts:AssumeRole" }]
  })
}

resource "aws_iam_role_policy_attachment" "node" {
  for_each = toset(["AmazonEKSWorkerNodePolicy", "AmazonEC2ContainerRegistryPullOnly"])

  role       = aws_iam_role.node.name
  policy_arn = "${local.arn}:iam::aws:policy/${each.key}"
}

resource "aws_launch_template" "node" {
  for_each = { system = { disk_gib = 20 }, gpu = { disk_gib = var.gpu_disk_gib } }

  name_prefix = "${var.name}-${each.key}-"

  block_device_mappings {
    device_name = "/dev/xvda"

    ebs {
      volume_type           = "gp3"
      volume_size           = each.value.disk_gib
      encrypted             = true
      delete_on_termination = true
    }
  }

  # A pod is two hops from the metadata service, so it cannot borrow the node's role.
  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  # The provider's default tags do not reach what Auto Scaling launches.
  dynamic "tag_specifications" {
    for_each = ["instance", "volume", "network-interface"]

    content {
      resource_type = tag_specifications.value
      tags          = merge(local.tags, { Name = "${var.name}-${each.key}" })
    }
  }
}

resource "aws_eks_node_group" "system" {
  cluster_name    = aws_eks_cluster.this.name
  version         = aws_eks_cluster.this.version
  node_group_name = "system"
  node_role_arn   = aws_iam_role.node.arn
  subnet_ids      = [for subnet in aws_subnet.private : subnet.id]
  ami_type        = "AL2023_x86_64_STANDARD"
  instance_types  = ["t3.medium"]

  launch_template {
    id      = aws_launch_template.node["system"].id
    version = aws_launch_template.node["system"].latest_version
  }

  scaling_config {
    min_size     = 2
    desired_size = 2
    max_size     = 2
  }

  # A node needs these to join. They must also outlive it: a CNI that loses its rights or its route
  # leaves network interfaces behind, and those keep the subnets from being deleted.
  depends_on = [aws_eks_addon.cni, aws_iam_role_policy_attachment.node, aws_route_table_association.private]
}

data "aws_ec2_instance_type_offerings" "gpu" {
  location_type = "availability-zone"

  filter {
    name   = "instance-type"
    values = [var.gpu_instance_type]
  }
}

resource "aws_eks_node_group" "gpu" {
  cluster_name    = aws_eks_cluster.this.name
  version         = aws_eks_cluster.this.version
  node_group_name = "gpu"
  node_role_arn   = aws_iam_role.node.arn
  ami_type        = "AL2023_x86_64_NVIDIA"
  instance_types  = [var.gpu_instance_type]
  capacity_type   = var.gpu_spot ? "SPOT" : "ON_DEMAND"

  # One zone, because gradients that cross zones are slower and are charged for.
  subnet_ids = [local.gpu_subnet.id]

  # The device plugin's chart requires this label, or one from Node Feature Discovery.
  labels = { "nvidia.com/gpu.present" = "true" }

  taint {
    key    = local.gpu_taint
    value  = "true"
    effect = "NO_SCHEDULE"
  }

  launch_template {
    id      = aws_launch_template.node["gpu"].id
    version = aws_launch_template.node["gpu"].latest_version
  }

  scaling_config {
    min_size     = var.gpu_nodes
    desired_size = var.gpu_nodes
    max_size     = max(var.gpu_nodes, 1) # EKS refuses 0.
  }

  # As for the system group.
  depends_on = [aws_eks_addon.cni, aws_iam_role_policy_attachment.node, aws_route_table_association.private]

  lifecycle {
    precondition {
      condition     = contains(data.aws_ec2_instance_type_offerings.gpu.locations, local.gpu_zone)
      error_message = "${local.gpu_zone} has no ${var.gpu_instance_type}. Change gpu_instance_type, or start zones with one that has it: ${jsonencode(sort(data.aws_ec2_instance_type_offerings.gpu.locations))}."
    }
  }
}

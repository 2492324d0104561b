# Shared storage on EFS, when storage is "efs".

locals {
  efs_count = var.storage == "efs" ? 1 : 0

  # The user and group that the chart's pods run as.
  pod_id = 1000
}

resource "aws_efs_file_system" "this" {
  count = local.efs_count

  encrypted = true
  tags      = { Name = var.name }

  # In the default mode throughput grows with size, and a small data set would starve the GPUs.
  throughput_mode = "elastic"
}

resource "aws_efs_mount_target" "this" {
  for_each = var.storage == "efs" ? local.zone_index : {}

  file_system_id  = aws_efs_file_system.this[0].id
  subnet_id       = aws_subnet.private[each.key].id
  security_groups = [aws_security_group.storage[0].id]
}

resource "aws_vpc_security_group_ingress_rule" "nfs" {
  count = local.efs_count

  description                  = "NFS from the nodes"
  security_group_id            = aws_security_group.storage[0].id
  referenced_security_group_id = local.node_security_group
  ip_protocol                  = "tcp"
  from_port                    = 2049
  to_port                      = 2049
}

# Only root can write to the top of a new file system, so pods get a directory of their own.
resource "aws_efs_access_point" "this" {
  count = local.efs_count

  file_system_id = aws_efs_file_system.this[0].id
  tags           = { Name = var.name }

  posix_user {
    uid = local.pod_id
    gid = local.pod_id
  }

  root_directory {
    path = "/sirtaki"

    creation_info {
      owner_uid   = local.pod_id
      owner_gid   = local.pod_id
      permissions = "0750"
    }
  }
}

# Shared storage on FSx for Lustre, when storage is "fsx".

locals {
  # Lustre's servers call each other and their clients, so connections open in three directions.
  lustre_rules = {
    for pair in setproduct([["nodes", "servers"], ["servers", "nodes"], ["servers", "servers"]], [[988, 988], [1018, 1023]]) :
    "${pair[0][0]} to ${pair[0][1]} on ${pair[1][0]}" => { source = pair[0][0], target = pair[0][1], ports = pair[1] }
    if var.storage == "fsx"
  }

  lustre_groups = { nodes = local.node_security_group, servers = one(aws_security_group.storage[*].id) }
}

resource "aws_vpc_security_group_ingress_rule" "lustre" {
  for_each = local.lustre_rules

  description                  = "Lustre from the ${each.value.source}"
  security_group_id            = local.lustre_groups[each.value.target]
  referenced_security_group_id = local.lustre_groups[each.value.source]
  ip_protocol                  = "tcp"
  from_port                    = each.value.ports[0]
  to_port                      = each.value.ports[1]
}

# The nodes' group already lets everything out.
resource "aws_vpc_security_group_egress_rule" "lustre" {
  for_each = { for key, rule in local.lustre_rules : key => rule if rule.source == "servers" }

  description                  = "Lustre to the ${each.value.target}"
  security_group_id            = local.lustre_groups[each.value.source]
  referenced_security_group_id = local.lustre_groups[each.value.target]
  ip_protocol                  = "tcp"
  from_port                    = each.value.ports[0]
  to_port                      = each.value.ports[1]
}

resource "aws_fsx_lustre_file_system" "this" {
  count = var.storage == "fsx" ? 1 : 0

  subnet_ids               = [local.gpu_subnet.id]
  security_group_ids       = [aws_security_group.storage[0].id]
  storage_capacity         = var.fsx_capacity_gib
  file_system_type_version = "2.15"
  tags                     = { Name = var.name }

  # A scratch file system would lose checkpoints when one of its servers fails.
  deployment_type             = "PERSISTENT_2"
  per_unit_storage_throughput = 250

  # A final backup would outlive `tofu destroy`, and be charged for.
  skip_final_backup = true

  # FSx refuses to create a file system whose servers cannot reach each other.
  depends_on = [aws_vpc_security_group_ingress_rule.lustre, aws_vpc_security_group_egress_rule.lustre]
}

# What the next steps need: kubectl, the image's push, and the Helm chart.

locals {
  storage_values = {
    efs = {
      fileSystemId  = one(aws_efs_file_system.this[*].id)
      accessPointId = one(aws_efs_access_point.this[*].id)
    }
    fsx = {
      fileSystemId = one(aws_fsx_lustre_file_system.this[*].id)
      dnsName      = one(aws_fsx_lustre_file_system.this[*].dns_name)
      mountName    = one(aws_fsx_lustre_file_system.this[*].mount_name)
    }
  }
}

output "kubeconfig_command" {
  description = "The command that points kubectl and helm at the cluster."
  value       = "aws eks update-kubeconfig --region ${var.region} --name ${aws_eks_cluster.this.name}"
}

output "image_repository" {
  description = "Where to push the training image."
  value       = aws_ecr_repository.this.repository_url
}

output "helm_values" {
  description = "Values for the Helm chart: save `tofu output -raw helm_values` and pass it to `helm install -f`."
  value = yamlencode(merge(
    { image = { repository = aws_ecr_repository.this.repository_url } },
    { for kind, values in local.storage_values : "storage" => { kind = kind, (kind) = values } if kind == var.storage },
  ))
}

# The versions of OpenTofu and of the providers, and how each provider connects.

terraform {
  required_version = ">= 1.9"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.46"
    }
    helm = {
      source  = "hashicorp/helm"
      version = "~> 3.1"
    }
  }
}

provider "aws" {
  region = var.region

  default_tags {
    tags = local.tags
  }
}

provider "helm" {
  kubernetes = {
    host                   = aws_eks_cluster.this.endpoint
    cluster_ca_certificate = base64decode(aws_eks_cluster.this.certificate_authority[0].data)

    # A token lasts 15 minutes, less than an apply, so it is fetched at the moment of use.
    exec = {
      api_version = "client.authentication.k8s.io/v1beta1"
      command     = "aws"
      args        = ["eks", "get-token", "--region", var.region, "--cluster-name", aws_eks_cluster.this.name, "--output", "json"]
    }
  }
}

data "aws_partition" "current" {}

locals {
  arn  = "arn:${data.aws_partition.current.partition}"
  tags = { "sirtaki:cluster" = var.name }
}

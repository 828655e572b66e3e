# ../region/variables.tf describes these, and has more.
variable "image" { type = string }
variable "domain" { type = string }
variable "caller_cidrs" { type = list(string) }
variable "admin_cidrs" { type = list(string) }
variable "deletion_protection" { default = true }
variable "aws_region" { default = "us-east-1" }

module "main" {
  source              = "../region"
  name                = "main"
  image               = var.image
  domain              = var.domain
  caller_cidrs        = var.caller_cidrs
  admin_cidrs         = var.admin_cidrs
  deletion_protection = var.deletion_protection
}

output "url" {
  value = module.main.url
}

provider "aws" {
  region = var.aws_region
}

provider "kubernetes" {
  host                   = module.main.cluster.host
  cluster_ca_certificate = module.main.cluster.certificate
  exec {
    api_version = "client.authentication.k8s.io/v1beta1"
    command     = "aws"
    args        = module.main.cluster.token_args
  }
}

provider "helm" {
  kubernetes = {
    host                   = module.main.cluster.host
    cluster_ca_certificate = module.main.cluster.certificate
    exec = {
      api_version = "client.authentication.k8s.io/v1beta1"
      command     = "aws"
      args        = module.main.cluster.token_args
    }
  }
}

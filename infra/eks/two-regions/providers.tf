provider "aws" {
  alias  = "us"
  region = "us-east-1"
}

provider "kubernetes" {
  alias                  = "us"
  host                   = module.us.cluster.host
  cluster_ca_certificate = module.us.cluster.certificate
  exec {
    api_version = "client.authentication.k8s.io/v1beta1"
    command     = "aws"
    args        = module.us.cluster.token_args
  }
}

provider "helm" {
  alias = "us"
  kubernetes = {
    host                   = module.us.cluster.host
    cluster_ca_certificate = module.us.cluster.certificate
    exec = {
      api_version = "client.authentication.k8s.io/v1beta1"
      command     = "aws"
      args        = module.us.cluster.token_args
    }
  }
}

provider "aws" {
  alias  = "eu"
  region = "eu-west-1"
}

provider "kubernetes" {
  alias                  = "eu"
  host                   = module.eu.cluster.host
  cluster_ca_certificate = module.eu.cluster.certificate
  exec {
    api_version = "client.authentication.k8s.io/v1beta1"
    command     = "aws"
    args        = module.eu.cluster.token_args
  }
}

provider "helm" {
  alias = "eu"
  kubernetes = {
    host                   = module.eu.cluster.host
    cluster_ca_certificate = module.eu.cluster.certificate
    exec = {
      api_version = "client.authentication.k8s.io/v1beta1"
      command     = "aws"
      args        = module.eu.cluster.token_args
    }
  }
}

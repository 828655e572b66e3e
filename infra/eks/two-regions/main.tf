# ../region/variables.tf describes these, and has more.
variable "image" { type = string }
variable "domain" { type = string }
variable "caller_cidrs" { type = list(string) }
variable "admin_cidrs" { type = list(string) }
variable "deletion_protection" { default = true }

resource "random_bytes" "peer_key" {
  length = 32
}

locals {
  peers  = { peers = { "peer.key" = random_bytes.peer_key.hex } }
  joined = { urls = { us = module.us.url, eu = module.eu.url }, peerKeySecret = "peers" }
}

# The hub: eu's NATS connects to its own.
module "us" {
  source              = "../region"
  providers           = { aws = aws.us, helm = helm.us, kubernetes = kubernetes.us }
  name                = "us"
  image               = var.image
  domain              = var.domain
  caller_cidrs        = var.caller_cidrs
  admin_cidrs         = var.admin_cidrs
  deletion_protection = var.deletion_protection
  peer_stores         = { eu = module.eu.store }
  more_secrets        = local.peers
  more_values = [yamlencode({
    regions = merge(local.joined, {
      hub = {
        enabled      = true
        annotations  = { "service.beta.kubernetes.io/aws-load-balancer-type" = "nlb" }
        sourceRanges = [module.eu.egress_cidr]
      }
    })
  })]
}

data "kubernetes_service_v1" "hub" {
  provider = kubernetes.us
  metadata {
    name      = "sandlot-hub"
    namespace = module.us.installed_in
  }
}

data "kubernetes_secret_v1" "leaf" {
  provider = kubernetes.us
  metadata {
    name      = "sandlot-leaf"
    namespace = module.us.installed_in
  }
}

module "eu" {
  source              = "../region"
  providers           = { aws = aws.eu, helm = helm.eu, kubernetes = kubernetes.eu }
  name                = "eu"
  image               = var.image
  domain              = var.domain
  caller_cidrs        = var.caller_cidrs
  admin_cidrs         = var.admin_cidrs
  deletion_protection = var.deletion_protection
  peer_stores         = { us = module.us.store }
  more_secrets        = merge(local.peers, { hub = { "leaf.creds" = data.kubernetes_secret_v1.leaf.data["leaf.creds"] } })
  more_values = [yamlencode({
    regions = merge(local.joined, {
      hubUrl    = "nats://${data.kubernetes_service_v1.hub.status[0].load_balancer[0].ingress[0].hostname}:7422"
      hubSecret = "hub"
    })
  })]
}

output "urls" {
  value = local.joined.urls
}

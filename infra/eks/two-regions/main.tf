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
  hub    = "us-hub.${var.domain}"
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
  peer_cidrs          = module.eu.control_cidrs
  more_secrets        = local.peers
  more_values = [yamlencode({
    nats = { names = [local.hub] }
    regions = merge(local.joined, {
      hub = {
        enabled      = true
        tls          = true
        annotations  = { "service.beta.kubernetes.io/aws-load-balancer-type" = "nlb" }
        sourceRanges = module.eu.control_cidrs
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

# The hub's certificate must name it before its load balancer exists.
resource "aws_route53_record" "hub" {
  provider = aws.us
  zone_id  = module.us.zone_id
  name     = local.hub
  type     = "CNAME"
  records  = [data.kubernetes_service_v1.hub.status[0].load_balancer[0].ingress[0].hostname]
  ttl      = 60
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
  peer_cidrs          = module.us.control_cidrs
  more_secrets = merge(local.peers, {
    hub = { for name in ["leaf.creds", "ca.pem"] : name => data.kubernetes_secret_v1.leaf.data[name] }
  })
  more_values = [yamlencode({
    regions = merge(local.joined, {
      hubUrl    = "tls://${aws_route53_record.hub.name}:7422"
      hubSecret = "hub"
    })
  })]
}

output "urls" {
  value = local.joined.urls
}

output "url" {
  description = "For SANDLOT_URL. Clients go to eu when us fails."
  value       = "${module.us.url},${module.eu.url}"
}

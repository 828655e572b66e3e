data "aws_route53_zone" "this" {
  name = var.domain
}

resource "aws_acm_certificate" "this" {
  domain_name               = local.host
  subject_alternative_names = ["*.${local.ports_domain}"]
  validation_method         = "DNS"
  lifecycle {
    create_before_destroy = true
  }
}

locals {
  proofs = { for each in aws_acm_certificate.this.domain_validation_options : each.domain_name => each }
}

resource "aws_route53_record" "proof" {
  for_each = local.names
  zone_id  = data.aws_route53_zone.this.zone_id
  name     = local.proofs[each.key].resource_record_name
  type     = local.proofs[each.key].resource_record_type
  records  = [local.proofs[each.key].resource_record_value]
  ttl      = 300
}

resource "aws_acm_certificate_validation" "this" {
  certificate_arn         = aws_acm_certificate.this.arn
  validation_record_fqdns = values(aws_route53_record.proof)[*].fqdn
}

resource "aws_route53_record" "api" {
  for_each = local.names
  zone_id  = data.aws_route53_zone.this.zone_id
  name     = each.key
  type     = "CNAME"
  records  = [data.kubernetes_service_v1.api.status[0].load_balancer[0].ingress[0].hostname]
  ttl      = 60
}

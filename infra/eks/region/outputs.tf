output "url" {
  value = "https://${local.host}"
}

output "cluster" {
  description = "What the helm and kubernetes providers need."
  value = {
    host        = aws_eks_cluster.this.endpoint
    certificate = base64decode(aws_eks_cluster.this.certificate_authority[0].data)
    token_args  = ["eks", "get-token", "--cluster-name", aws_eks_cluster.this.name, "--region", data.aws_region.this.region]
  }
}

output "store" {
  value = { url = local.store_url, arn = aws_s3_bucket.snapshots.arn }
}

output "egress_cidr" {
  description = "From where its sandboxes reach the internet."
  value       = "${aws_eip.egress.public_ip}/32"
}

output "control_cidrs" {
  description = "From where its api and NATS reach other regions, and no sandbox does. Empty without `peer_stores`."
  value       = [for each in aws_eip.control : "${each.public_ip}/32"]
}

output "zone_id" {
  value = data.aws_route53_zone.this.zone_id
}

output "installed_in" {
  description = "The namespace. It is unknown until the release is installed, so whatever uses it waits."
  value       = helm_release.this.id == "" ? "" : helm_release.this.namespace
}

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
  description = "From where this region, and its sandboxes, reach the internet."
  value       = "${aws_eip.egress.public_ip}/32"
}

output "installed_in" {
  description = "The namespace. It is unknown until the release is installed, so whatever uses it waits."
  value       = helm_release.this.id == "" ? "" : helm_release.this.namespace
}

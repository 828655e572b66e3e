locals {
  host         = "${var.name}.${var.domain}"
  ports_domain = "${var.name}-ports.${var.domain}"
  names        = toset([local.host, "*.${local.ports_domain}"])
  store_url    = "s3://${aws_s3_bucket.snapshots.bucket}/snapshots?region=${data.aws_region.this.region}"
  database_url = "postgresql://sandlot:${random_password.database.result}@${aws_db_instance.this.address}/sandlot"
}

resource "kubernetes_namespace_v1" "this" {
  metadata {
    name   = "sandlot"
    labels = { "pod-security.kubernetes.io/enforce" = "privileged" }
  }
  depends_on = [aws_eks_node_group.this]
}

resource "kubernetes_secret_v1" "this" {
  for_each = toset(concat(["database"], nonsensitive(keys(var.more_secrets))))
  metadata {
    name      = each.key
    namespace = kubernetes_namespace_v1.this.metadata[0].name
  }
  data = each.key == "database" ? { url = "${local.database_url}?sslmode=require" } : var.more_secrets[each.key]
}

resource "helm_release" "this" {
  name      = "sandlot"
  namespace = kubernetes_namespace_v1.this.metadata[0].name
  chart     = "${path.module}/../../helm/sandlot"
  # An upgrade drains the workers one after the other.
  timeout = 900 + var.workers.count * local.drain_seconds
  values = concat([yamlencode({
    image          = var.image
    region         = var.name
    databaseSecret = kubernetes_secret_v1.this["database"].metadata[0].name
    store          = { url = local.store_url }
    pools          = var.pools
    regions        = { stores = { for name, store in var.peer_stores : name => store.url } }
    settings = {
      SANDLOT_VMM          = "firecracker"
      SANDLOT_WORKER_SLOTS = 512
      # A day beyond the database's backups, so that the oldest still finds its snapshots.
      SANDLOT_COLLECT_AFTER_S = (aws_db_instance.this.backup_retention_period + 1) * 86400
    }
    worker = {
      hostPath     = local.host_path
      localDisks   = "/dev/disk/by-id/nvme-Amazon_EC2_NVMe_Instance_Storage_*"
      drainSeconds = local.drain_seconds
    }
    api = {
      portsDomain = local.ports_domain
      behindTls   = true
      service = {
        type         = "LoadBalancer"
        port         = 443
        sourceRanges = concat(var.caller_cidrs, var.peer_cidrs)
        annotations = {
          "service.beta.kubernetes.io/aws-load-balancer-type"     = "nlb"
          "service.beta.kubernetes.io/aws-load-balancer-ssl-cert" = aws_acm_certificate_validation.this.certificate_arn
        }
      }
    }
  })], var.more_values)
  depends_on = [kubernetes_secret_v1.this, aws_eks_pod_identity_association.worker, aws_iam_role_policy.snapshots]
}

data "kubernetes_service_v1" "api" {
  metadata {
    name      = "sandlot-api"
    namespace = helm_release.this.namespace
  }
  depends_on = [helm_release.this]
}

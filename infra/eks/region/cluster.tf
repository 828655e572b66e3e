locals {
  roles = {
    cluster = { service = "eks", policies = ["AmazonEKSClusterPolicy"] }
    node = {
      service  = "ec2"
      policies = ["AmazonEKSWorkerNodePolicy", "AmazonEKS_CNI_Policy", "AmazonEC2ContainerRegistryPullOnly"]
    }
    worker = { service = "pods.eks", policies = [] }
  }
  host_path = "/var/lib/sandlot-k8s"
}

resource "aws_iam_role" "this" {
  for_each = local.roles
  name     = "${local.name}-${each.key}"
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = ["sts:AssumeRole", "sts:TagSession"]
      Principal = { Service = "${each.value.service}.amazonaws.com" }
    }]
  })
}

resource "aws_iam_role_policy_attachment" "this" {
  for_each   = merge([for role, of in local.roles : { for policy in of.policies : policy => role }]...)
  role       = aws_iam_role.this[each.value].name
  policy_arn = "arn:aws:iam::aws:policy/${each.key}"
}

resource "aws_eks_cluster" "this" {
  name     = local.name
  version  = var.kubernetes_version
  role_arn = aws_iam_role.this["cluster"].arn
  access_config {
    authentication_mode                         = "API"
    bootstrap_cluster_creator_admin_permissions = true
  }
  vpc_config {
    subnet_ids              = aws_subnet.private[*].id
    endpoint_private_access = true
    public_access_cidrs     = var.admin_cidrs
  }
  depends_on = [aws_iam_role_policy_attachment.this, aws_route_table_association.private]
}

resource "aws_eks_addon" "this" {
  for_each = {
    vpc-cni                = jsonencode({ enableNetworkPolicy = "true" })
    eks-pod-identity-agent = null
  }
  cluster_name                = aws_eks_cluster.this.name
  addon_name                  = each.key
  configuration_values        = each.value
  resolve_conflicts_on_create = "OVERWRITE"
}

resource "aws_launch_template" "node" {
  name_prefix = "${local.name}-"
  # With one hop, no pod reaches the node's own role.
  metadata_options {
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }
  block_device_mappings {
    device_name = "/dev/xvda"
    ebs {
      volume_size = 50
      volume_type = "gp3"
      encrypted   = true
    }
  }
  user_data = base64encode(templatefile("${path.module}/user-data.mime", {
    seconds       = local.drain_seconds
    hook          = local.hook_name
    worker_folder = "${local.host_path}/data/worker"
    script        = filebase64("${path.module}/drain-on-termination")
  }))
}

resource "aws_eks_node_group" "this" {
  for_each = {
    control = { instance_type = "m5.large", count = 3 }
    workers = var.workers
  }
  cluster_name    = aws_eks_cluster.this.name
  node_group_name = each.key
  node_role_arn   = aws_iam_role.this["node"].arn
  subnet_ids      = each.key == "workers" ? aws_subnet.private[*].id : local.control_subnets
  ami_type        = "AL2023_x86_64_STANDARD"
  instance_types  = [each.value.instance_type]
  labels          = each.key == "workers" ? { "sandlot.dev/kvm" = "true" } : {}
  dynamic "taint" {
    for_each = each.key == "workers" ? [1] : []
    content {
      key    = "sandlot.dev/kvm"
      effect = "NO_SCHEDULE"
    }
  }
  launch_template {
    id      = aws_launch_template.node.id
    version = aws_launch_template.node.latest_version
  }
  scaling_config {
    min_size     = each.value.count
    desired_size = each.value.count
    max_size     = each.value.count + 1
  }
  depends_on = [aws_eks_addon.this]
}

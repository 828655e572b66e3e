# EC2 gives a node that shuts down about three minutes, which is too little for a full worker.
# This hook holds a termination back until drain-on-termination, on the node, releases it.

locals {
  drain_seconds = 600
  hook_name     = "sandlot-drain"
  worker_group  = aws_eks_node_group.this["workers"].resources[0].autoscaling_groups[0].name
}

resource "aws_autoscaling_lifecycle_hook" "drain" {
  name                   = local.hook_name
  autoscaling_group_name = local.worker_group
  lifecycle_transition   = "autoscaling:EC2_INSTANCE_TERMINATING"
  heartbeat_timeout      = local.drain_seconds + 60
  default_result         = "CONTINUE"
}

resource "aws_iam_role_policy" "release_hook" {
  role = aws_iam_role.this["node"].name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Effect   = "Allow"
        Action   = "autoscaling:CompleteLifecycleAction"
        Resource = "arn:aws:autoscaling:*:*:autoScalingGroup:*:autoScalingGroupName/${local.worker_group}"
      },
      {
        Effect   = "Allow"
        Action   = "autoscaling:DescribeAutoScalingInstances"
        Resource = "*"
      },
    ]
  })
}

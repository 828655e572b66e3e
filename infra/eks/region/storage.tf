resource "random_password" "database" {
  length  = 32
  special = false
}

resource "aws_db_subnet_group" "this" {
  name       = local.name
  subnet_ids = aws_subnet.private[*].id
}

resource "aws_security_group" "database" {
  name   = "${local.name}-database"
  vpc_id = aws_vpc.this.id
  ingress {
    protocol        = "tcp"
    from_port       = 5432
    to_port         = 5432
    security_groups = [aws_eks_cluster.this.vpc_config[0].cluster_security_group_id]
  }
}

resource "aws_db_instance" "this" {
  identifier                = local.name
  engine                    = "postgres"
  engine_version            = "15"
  instance_class            = "db.m6g.large"
  multi_az                  = true
  storage_type              = "gp3"
  allocated_storage         = 50
  max_allocated_storage     = 1000
  storage_encrypted         = true
  db_name                   = "sandlot"
  username                  = "sandlot"
  password                  = random_password.database.result
  db_subnet_group_name      = aws_db_subnet_group.this.name
  vpc_security_group_ids    = [aws_security_group.database.id]
  backup_retention_period   = 7
  deletion_protection       = var.deletion_protection
  final_snapshot_identifier = "${local.name}-final"
}

# S3 encrypts a new bucket, and closes it to the public, by default.
resource "aws_s3_bucket" "snapshots" {
  bucket_prefix = "${local.name}-"
  force_destroy = !var.deletion_protection
}

resource "aws_iam_role_policy" "snapshots" {
  role = aws_iam_role.this["worker"].name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Effect   = "Allow"
        Action   = ["s3:PutObject", "s3:DeleteObject"]
        Resource = "${aws_s3_bucket.snapshots.arn}/*"
      },
      {
        Effect = "Allow"
        Action = ["s3:GetObject", "s3:ListBucket"]
        Resource = flatten([
          for arn in concat([aws_s3_bucket.snapshots.arn], values(var.peer_stores)[*].arn) : [arn, "${arn}/*"]
        ])
      },
    ]
  })
}

resource "aws_eks_pod_identity_association" "worker" {
  cluster_name    = aws_eks_cluster.this.name
  namespace       = "sandlot"
  service_account = "sandlot-worker"
  role_arn        = aws_iam_role.this["worker"].arn
}

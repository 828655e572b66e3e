# `tofu test` applies the module to providers that only pretend. It reaches no account.

mock_provider "aws" {
  mock_data "aws_availability_zones" {
    defaults = { names = ["a", "b", "c"] }
  }
  mock_data "aws_region" {
    defaults = { region = "us-east-1" }
  }
  mock_resource "aws_iam_role" {
    defaults = { arn = "arn:aws:iam::123456789012:role/mocked" }
  }
  mock_resource "aws_s3_bucket" {
    defaults = { bucket = "own", arn = "arn:aws:s3:::own" }
  }
  mock_resource "aws_launch_template" {
    defaults = { id = "lt-0123456789abcdef0" }
  }
  mock_resource "aws_eks_node_group" {
    defaults = { resources = [{ autoscaling_groups = [{ name = "group" }], remote_access_security_group_id = "" }] }
  }
  mock_resource "aws_eks_cluster" {
    defaults = { certificate_authority = [{ data = "bW9ja2Vk" }] }
  }
  mock_resource "aws_acm_certificate" {
    defaults = {
      arn = "arn:aws:acm:us-east-1:123456789012:certificate/mocked"
      domain_validation_options = [
        { domain_name = "us.example.com", resource_record_name = "a", resource_record_type = "CNAME", resource_record_value = "a" },
        { domain_name = "*.us-ports.example.com", resource_record_name = "b", resource_record_type = "CNAME", resource_record_value = "b" },
      ]
    }
  }
}

mock_provider "helm" {}

mock_provider "kubernetes" {
  mock_data "kubernetes_service_v1" {
    defaults = { status = [{ load_balancer = [{ ingress = [{ hostname = "balancer.test", ip = "", ip_mode = "" }] }] }] }
  }
}

variables {
  name         = "us"
  image        = "sandlot:1"
  domain       = "example.com"
  caller_cidrs = ["192.0.2.0/24"]
  admin_cidrs  = ["192.0.2.1/32"]
  peer_stores  = { eu = { url = "s3://other/snapshots?region=eu-west-1", arn = "arn:aws:s3:::other" } }
  more_secrets = { peers = { "peer.key" = "00" } }
}

run "a_region" {
  assert {
    condition     = jsondecode(aws_iam_role_policy.snapshots.policy).Statement[0].Resource == "arn:aws:s3:::own/*"
    error_message = "Workers may write only to their own bucket."
  }
  assert {
    condition     = contains(jsondecode(aws_iam_role_policy.snapshots.policy).Statement[1].Resource, "arn:aws:s3:::other/*")
    error_message = "Workers must read other regions' buckets."
  }
  assert {
    condition     = aws_route53_record.api["*.us-ports.example.com"].records == toset(["balancer.test"])
    error_message = "Ports' names must lead to the API."
  }
}

terraform {
  required_version = ">= 1.9"
  required_providers {
    aws        = { source = "hashicorp/aws", version = "~> 6.0" }
    helm       = { source = "hashicorp/helm", version = "~> 3.0" }
    kubernetes = { source = "hashicorp/kubernetes", version = "~> 3.0" }
    random     = { source = "hashicorp/random", version = "~> 3.6" }
  }
}

variable "name" {
  description = "Sandlot's name for the region, which ends every id."
  type        = string
  validation {
    condition     = can(regex("^[a-z][a-z0-9]{0,15}$", var.name))
    error_message = "Up to 16 lower-case letters and digits, the first a letter."
  }
}

variable "image" {
  description = "Built from infra/container for x86-64, in a registry that the nodes can pull from."
  type        = string
}

variable "domain" {
  description = "A public Route 53 zone. The API is NAME.DOMAIN, and ports are *.NAME-ports.DOMAIN."
  type        = string
}

variable "caller_cidrs" {
  description = "Who may reach the API and sandboxes' ports."
  type        = list(string)
}

variable "admin_cidrs" {
  description = "Who may reach Kubernetes. The machine that applies this must be among them."
  type        = list(string)
}

variable "vpc_cidr" {
  type    = string
  default = "10.80.0.0/16"
}

variable "kubernetes_version" {
  type    = string
  default = "1.34"
}

variable "workers" {
  description = "Bare metal with local disks: a managed node group cannot turn nested KVM on."
  type        = object({ instance_type = string, count = number })
  default     = { instance_type = "m5d.metal", count = 2 }
}

variable "pools" {
  description = "Pre-booted microVMs on each worker: of base, and of any TENANT/TEMPLATE."
  type        = map(number)
  default     = { base = 32 }
}

variable "deletion_protection" {
  description = "Of the database and the bucket. Apply false before a destroy."
  type        = bool
  default     = true
}

variable "peer_stores" {
  description = "The other regions' `store` outputs, by their names. Workers read from them what moves or is copied here."
  type        = map(object({ url = string, arn = string }))
  default     = {}
}

variable "peer_cidrs" {
  description = "The other regions' `control_cidrs`. Their apis carry streams to this one's."
  type        = list(string)
  default     = []
}

variable "more_values" {
  description = "YAML documents for the chart."
  type        = list(string)
  default     = []
}

variable "more_secrets" {
  description = "Made in the release's namespace before it is installed."
  type        = map(map(string))
  default     = {}
  sensitive   = true
}

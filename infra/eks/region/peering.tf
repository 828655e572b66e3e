# Other regions let this one's api and NATS in by their address. Sandboxes leave through the first
# NAT gateway, so where there are other regions, the control nodes get one of their own.

locals {
  has_peers       = length(var.peer_stores) > 0
  control_subnets = local.has_peers ? aws_subnet.control[*].id : aws_subnet.private[*].id
}

resource "aws_subnet" "control" {
  count             = local.has_peers ? local.zones : 0
  vpc_id            = aws_vpc.this.id
  availability_zone = data.aws_availability_zones.all.names[count.index]
  cidr_block        = cidrsubnet(var.vpc_cidr, 4, count.index + 1)
  tags              = { Name = "${local.name}-control" }
}

resource "aws_eip" "control" {
  count  = local.has_peers ? 1 : 0
  domain = "vpc"
}

resource "aws_nat_gateway" "control" {
  count         = length(aws_eip.control)
  allocation_id = aws_eip.control[0].id
  subnet_id     = aws_subnet.public[0].id
  depends_on    = [aws_route_table_association.public]
}

resource "aws_route_table" "control" {
  count  = length(aws_eip.control)
  vpc_id = aws_vpc.this.id
  route {
    cidr_block     = "0.0.0.0/0"
    nat_gateway_id = aws_nat_gateway.control[0].id
  }
}

resource "aws_route_table_association" "control" {
  count          = length(aws_subnet.control)
  subnet_id      = aws_subnet.control[count.index].id
  route_table_id = aws_route_table.control[0].id
}

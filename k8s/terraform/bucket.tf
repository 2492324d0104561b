# The right to read data_bucket, for the pods that copy a data set to the shared storage.

resource "aws_iam_role_policy" "staging" {
  count = var.data_bucket == null ? 0 : 1

  name = "read-data-bucket"
  role = aws_iam_role.pod["staging"].name

  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Effect = "Allow", Action = "s3:ListBucket", Resource = "${local.arn}:s3:::${var.data_bucket}" },
      { Effect = "Allow", Action = "s3:GetObject", Resource = "${local.arn}:s3:::${var.data_bucket}/*" },
    ]
  })
}

# The repository for the training image.

resource "aws_ecr_repository" "this" {
  name = var.name

  # Nodes cache images by tag, so a tag that moved could give two ranks different code.
  image_tag_mutability = "IMMUTABLE"

  # Otherwise `tofu destroy` stops at a repository that holds images.
  force_delete = true

  image_scanning_configuration {
    scan_on_push = true
  }
}

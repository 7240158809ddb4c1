"""The workers that models share. Each model's loader builds one around its own layers."""

"""What services need when something other than `sandlot up` starts them."""

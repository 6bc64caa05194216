"""Messages to a `Prompt`: the template, control tokens, images, fitting and the segment cache."""

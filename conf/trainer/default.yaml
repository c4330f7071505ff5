# Your own trainer/NAME.yaml goes on top of the defaults.
{}

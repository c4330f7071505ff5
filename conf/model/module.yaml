name: module
net:
  _target_: ??? # your torch.nn.Module, as in nets.Mine; add its arguments as +model.net.width=64

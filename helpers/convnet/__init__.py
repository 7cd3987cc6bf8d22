"""ZFNet and its variants, pretrained nets, training and transfer."""

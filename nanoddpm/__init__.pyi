# Editors and type checkers do not run __init__.py, so this tells them where the root modules are.
import bench as bench
import data as data
import ddpm as ddpm
import distill as distill
import novelty as novelty
import sample as sample
import toy as toy
import train as train
import unet as unet

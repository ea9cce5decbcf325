"""The controller. It sees engines and trainers only through their protocols."""

#!/bin/bash
# The guest's first process. It makes the machine a node, and then waits for QEMU to be stopped.
set -eu
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

mount --make-rshared /
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /dev/shm && mount -t tmpfs tmpfs /dev/shm
modprobe --all virtio_net overlay br_netfilter nf_conntrack
echo 1 >/proc/sys/net/ipv4/ip_forward
hostname localhost

ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2 # QEMU drops what takes this route, but Services' addresses need one
iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE # so that pods reach the stand-in for the hub

mkdir -p /volumes/models /volumes/voices
mount /dev/vdb /mnt
containerd --root=/mnt/containerd --log-level=warn &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
kubelet --config=/etc/node/kubelet.json --kubeconfig=/etc/node/kubeconfig --node-ip=10.0.2.15 \
    --housekeeping-interval=60s &
kube-proxy --kubeconfig=/etc/node/kubeconfig --cluster-cidr=10.244.0.0/24 --conntrack-max-per-core=0 &
coredns -conf /etc/node/Corefile &
wait

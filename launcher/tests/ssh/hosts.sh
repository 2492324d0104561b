#!/bin/bash
# Process 1 of private namespaces: makes the hosts a and b, each a network namespace with an sshd and an interface of
# another name, on a bridge in this one. They live until standard input closes. The argument is a folder for the keys.
set -eu
cd "$1"
mount -t tmpfs tmpfs /run
mkdir -m 755 /run/sshd .ssh
ssh-keygen -q -t ed25519 -N '' -f 'the key'
cp 'the key.pub' .ssh/authorized_keys
echo 'printf "a login script prints\nthis"' >.ssh/rc
printf 'root:x:0:0::%s:/bin/sh\nsshd:x:100:65534::/run/sshd:/bin/false\n' "$PWD" >passwd
echo 'root:*:1:0:99999:7:::' >shadow
mount --bind passwd /etc/passwd
mount --bind shadow /etc/shadow

ip link set lo up
for network in 1 2; do
    ip link add bridge$network type bridge
    ip address add 10.77.$network.1/24 dev bridge$network
    ip link set bridge$network up
done
ip address add fd77::1/64 dev bridge1 nodad

number=2
for host in a b; do
    ip netns add $host
    ip -n $host link set lo up
    for network in 1 2; do
        ip link add to-$host$network type veth peer name of-$host$network netns $host
        ip link set to-$host$network master bridge$network up
        ip -n $host address add 10.77.$network.$number/24 dev of-$host$network
        ip -n $host link set of-$host$network up
    done
    ip -n $host address add fd77::$number/64 dev of-${host}1 nodad
    ip netns exec $host unshare --uts sh -ec 'hostname "$0"; exec "$@"' $host \
        "$(command -v sshd)" -f /dev/null -p 2222 -h "$PWD/the key" -o StrictModes=no -o "PidFile=$PWD/$host.pid"
    number=$((number + 1))
done
until [ -s a.pid ] && [ -s b.pid ]; do sleep 0.02; done
echo ready
read -r _ || true

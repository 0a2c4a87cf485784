#!/bin/bash
# Runs inside the guest: the package's whole life, with its units unchanged.
set -euo pipefail
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; journalctl --no-pager -u limiter -n 25; limiter status' ERR
config=/etc/limiter/limiter.toml
remote() { ip netns exec remote "$@"; }
# How many of $2 requests with the key $1 pass, over one connection.
passes() { remote curl -s -o /dev/null -w '%{http_code}\n' -H "X-Api-Key: $1" "http://198.18.0.1:8080/?[1-$2]" | grep -c 200 || true; }
status() { curl -s 127.0.0.1:9464/status | jq -r "$1"; }
attached() { bpftool net show dev gateway | grep -c "$1" || true; }
until_true() { for _ in $(seq 150); do eval "$1" && return; sleep 0.2; done; false; }

echo "== install on $(uname -r)"
dpkg -i /limiter.deb > /dev/null
ip netns add remote
ip link add gateway type veth peer name remote netns remote
ip address add 198.18.0.1/24 dev gateway; ip link set gateway up
remote ip address add 198.18.0.2/24 dev remote; remote ip link set remote up
sed -i 's/:9000/:80/; s/^mode = .*/mode = "tc"\ninterfaces = ["gateway"]/' $config
for name in acme:20/day late:20/day load:100000/s; do
    printf '[tenants.%s]\nplan = "standard"\nkeys = ["%s"]\nlimits.default.rate = "%s"\n' "${name%:*}" "$(echo "${name%:*}" | limiter key hash)" "${name#*:}" >> $config
done
systemctl enable --quiet --now limiter.socket limiter.service
systemd-analyze security --threshold=30 limiter.service | tail -n 1
grep -qE '^CapPrm:\s+0+$' "/proc/$(systemctl show -P MainPID limiter)/status"

echo "== TC decides, and psi=0 warns once"
[ "$(passes acme 30)" = 20 ]
[ "$(status .kernel.mode)" = tc ]
[ "$(status .kernel.tickets)" -ge 25 ]
[ "$(journalctl -u limiter | grep -c 'cannot read PSI')" = 1 ]

echo "== the manual's bpftool recipes"
sed -n '/^## Looking with bpftool/,/^## Alerts/p' /operations.md | sed -n '/^```sh/,/^```$/{/```/!p}' | sed s/eth0/gateway/ | bash -e | cut -c 1-150 | head -n 300 > /tmp/recipes
grep -q full_at /tmp/recipes; grep -q held_packets /tmp/recipes

echo "== reload"
systemctl reload limiter
echo 'brust = 1' >> $config
if systemctl reload limiter 2> /dev/null; then false; fi
until_true 'journalctl -u limiter | grep "unknown key .brust" > /dev/null'
sed -i '$d' $config
[ "$(passes acme 3)" = 0 ]

echo "== kill -9 keeps the buckets and leaves one filter"
for _ in 1 2; do
    old=$(systemctl show -P MainPID limiter); kill -9 "$old"
    until_true '[ "$(systemctl show -P MainPID limiter)" != "$old" ] && systemctl -q is-active limiter'
done
[ "$(attached limiter_tc)" = 1 ]
[ "$(passes acme 3)" = 0 ]

echo "== an upgrade to XDP under load refuses no connection, and keeps the configuration"
sed -i 's/^mode = .*/mode = "xdp"/' $config
systemctl reset-failed limiter
remote wrk -t 1 -c 4 -d 25s --timeout 20s -H 'X-Api-Key: load' http://198.18.0.1:8080/ > /tmp/load &
sleep 2; dpkg -i /limiter.deb > /dev/null; wait
grep 'requests in' /tmp/load
if grep -E 'Socket errors|Non-2xx' /tmp/load; then false; fi
before=$(status .kernel.tickets)
[ "$(passes late 30)" = 20 ]
[ "$(status .kernel.mode)" = xdp ]
[ "$(status .kernel.tickets)" -ge $((before + 25)) ]
[ "$(attached limiter_tc)" = 0 ]

echo "== removal leaves nothing"
sed -i 's/^mode = .*/mode = "tc"/' $config; systemctl restart limiter
dpkg -r limiter > /dev/null
until_true '! bpftool prog show | grep limiter_ > /dev/null && ! bpftool map show | grep lim_ > /dev/null'
[ -f $config ]
echo "every check passed"

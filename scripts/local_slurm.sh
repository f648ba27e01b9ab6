#!/usr/bin/env bash
# Runs a private Slurm cluster of two nodes on this machine, until this script is ended.
#
#   scripts/local_slurm.sh DIR &
#   export SLURM_CONF=DIR/slurm.conf      # usable once DIR/ready exists
#
# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge. It has no accounting (sacct).
set -euo pipefail
mkdir -p "$1"
dir=$(realpath "$1")
read -r controller_port port1 port2 < <(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
print(*(s.getsockname()[1] for s in sockets))')

mkdir -p "$dir"/{state,spool-n1,spool-n2}
export SLURM_CONF=$dir/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=relgraph
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$controller_port
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its credential to expire.
AuthInfo=socket=$dir/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$dir/state
SlurmctldPidFile=$dir/slurmctld.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdSpoolDir=$dir/spool-%n
SlurmdPidFile=$dir/slurmd-%n.pid
SlurmdLogFile=$dir/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
# Small, so that a short sweep already has to split its arrays.
MaxArraySize=2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$port1 CPUs=1
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$port2 CPUs=1
PartitionName=main Nodes=n1,n2 Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=n1,n2 State=UP PriorityTier=2
CONF

stop() {
    timeout 10 scancel --me --signal=KILL --full 2>/dev/null || true
    sleep 1
    kill $(jobs -p) 2>/dev/null || true
    wait
}
trap stop EXIT
trap exit INT TERM

(umask 077 && head -c 128 /dev/urandom > "$dir/munge.key")
munged --foreground --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" \
    --pid-file="$dir/munged.pid" --seed-file="$dir/munged.seed" 2> "$dir/munged.log" &
for _ in $(seq 50); do [ -S "$dir/munge.socket" ] && break; sleep 0.1; done
slurmctld -D -c 2>/dev/null &
for node in n1 n2; do slurmd -D -N $node 2>/dev/null & done

for _ in $(seq 100); do
    if [ "$(sinfo --noheader --partition=main --states=idle --format=%D 2>/dev/null)" = 2 ]; then
        touch "$dir/ready"
        wait
    fi
    sleep 0.2
done
echo "Slurm did not come up; its logs are in $dir" >&2
exit 1

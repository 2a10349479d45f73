#!/busybox sh
# The guest's first process. It mounts the host's /usr and runs the commands that the host names.
set -e
/busybox mkdir -p /dev /proc /sys /tmp /run /var/cache /var/log /usr /host
/busybox mount -t devtmpfs dev /dev
exec >/dev/console 2>&1
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sys /sys
/busybox modprobe -a virtio_pci 9pnet_virtio 9p
options=trans=virtio,version=9p2000.L,msize=512000
/busybox mount -t 9p -o $options,ro,cache=loose usr /usr
/busybox mount -t 9p -o $options host /host
for folder in bin sbin lib64 lib/x86_64-linux-gnu; do
    /busybox ln -s /usr/$folder /$folder
done
/busybox mkdir -p /etc/libibverbs.d /fallback
echo driver mthca >/etc/libibverbs.d/mthca.driver
/busybox --install -s /fallback
export PATH=/opt/sbin:/usr/sbin:/usr/bin:/fallback LD_LIBRARY_PATH=/opt/lib HOME=/tmp
/busybox ip link set lo up
cd /tmp
# Forget what the boot said about emulated timers. From here on the console shows warnings.
/busybox dmesg -c >/dev/null
/busybox dmesg -n 5

set +e
exec 3<>/dev/ttyS1
/busybox stty raw -echo <&3
echo ready >&3
while read -r job <&3; do
    (
        /bin/sh "/host/$job.sh" </dev/null >"/host/$job.out" 2>"/host/$job.err" 3>&-
        echo "$job" $? >&3
    ) &
done

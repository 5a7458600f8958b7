# The program of every job in the fault suite. It writes what it really does to a file of its own.
beats=$1 lines=$2 failures=$3 code=$4 temper=$5 gate=$6
exec 8>>"truth/$LEASEHAND_FENCE.$$" 9<>never
record="start $EPOCHREALTIME $$"$'\n'
for name in "${!LEASEHAND_@}" "${!FAULTS_@}"; do record+="env $name=${!name}"$'\n'; done
for word; do record+="arg $word"$'\n'; done
printf %s "$record" >&8

# Nothing is ever written to `never`, so reading it is a pause that starts no process.
if [ "$temper" != meek ]; then trap '' TERM; fi
if [ "$temper" = forking ]; then
    setsid bash -c 'echo "child $$"; while :; do echo "alive $EPOCHREALTIME"; read -t 0.05 -u 9; done' >&8 &
fi
printed=0
while ((beats-- > 0)) || { [ -n "$gate" ] && [ ! -e "$gate" ]; }; do
    text=
    for ((line = 0; line < lines; line++)); do text+="line $((++printed)) of fence $LEASEHAND_FENCE"$'\n'; done
    echo "alive $EPOCHREALTIME $printed" >&8
    printf %s "$text"
    read -t 0.05 -u 9
done
if ((LEASEHAND_ATTEMPT <= failures)); then code=1; fi
echo "exit $EPOCHREALTIME $code" >&8
exit "$code"

# shellcheck shell=dash
# Runs the script of job $1, hands over its output, and reports its status on descriptor 3.

cd /tmp || exit
# The output goes to files, so that what the script leaves running holds nothing up.
sh -c '. /opt/lab/helpers.sh; . "$0"' "/run/control/$1.sh" >"/run/jobs/$1.out" 2>"/run/jobs/$1.err" 3>&-
status=$?
cp "/run/jobs/$1.out" "/run/jobs/$1.err" /run/control/
echo "$1 $status" >&3

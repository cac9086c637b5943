# For the other scripts to source. It makes the virtual environment $venv, which borrows the packages of $python, and
# defines `install` for packages of its own. Otherwise pip would download torch again, in a CUDA build.
# If the calling script has already run to its `mark_installed`, unchanged, this ends it.
borrowed=$("$python" -c 'import importlib.util as u, pathlib as p; print(p.Path(u.find_spec("torch").origin).parents[1])')
stamp="$(cksum <"$0") $borrowed"
if [ "$(cat "$venv/installed" 2>/dev/null)" = "$stamp" ] && [ -x "$venv/bin/python" ]; then exit 0; fi

echo "Installing into $venv" >&2
"$python" -m venv --clear --without-pip "$venv"
# pip is borrowed too. That is safe, because pip removes nothing outside the environment that it runs in.
echo "$borrowed" >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"

install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile "$@"; }
mark_installed() { echo "$stamp" >"$venv/installed"; }

# A broad set of built-in modules. Each result is registered, and all are written to `results.json` at the end.
- hosts: all
  gather_facts: false
  vars:
    d: "{{ playbook_dir }}/site"
  tasks:
    - {register: r_ping, ping: {data: "é {a}"}}
    - {register: r_crash, ping: {data: crash}, ignore_errors: true}
    - {register: r_setup, setup: {gather_subset: [min], filter: [ansible_user_*, ansible_distribution*, ansible_python]}}
    - {register: r_dir, file: {path: "{{ d }}/parts", state: directory, mode: "0755"}}
    - {register: r_copy, copy: {content: "{{ item }}\n", dest: "{{ d }}/parts/{{ item }}"}, loop: [a, b, a]}
    - {register: r_empty, copy: {content: "", dest: "{{ d }}/empty"}}
    - {register: r_template, template: {src: greeting.j2, dest: "{{ d }}/greeting", validate: "test -s %s"}, diff: true}
    - {register: r_assemble, assemble: {src: "{{ d }}/parts", dest: "{{ d }}/whole"}}
    - {register: r_line, lineinfile: {path: "{{ d }}/whole", line: c}, diff: true}
    - {register: r_block, blockinfile: {path: "{{ d }}/whole", block: "x\ny"}}
    - {register: r_replace, replace: {path: "{{ d }}/whole", regexp: ^x$, replace: z}}
    - {register: r_check, lineinfile: {path: "{{ d }}/whole", line: never}, check_mode: true}
    - {register: r_link, file: {src: "{{ d }}/whole", dest: "{{ d }}/link", state: link}}
    - {register: r_stat, stat: {path: "{{ d }}/link", follow: true}}
    - {register: r_slurp, slurp: {src: "{{ d }}/whole"}}
    - {register: r_missing, slurp: {src: "{{ d }}/none"}, ignore_errors: true}
    - {register: r_find, find: {paths: "{{ d }}/parts", patterns: a}}
    - {register: r_fetch, fetch: {src: "{{ d }}/whole", dest: "{{ d }}/fetched", flat: true}}
    - {register: r_tar, command: {argv: [tar, -cf, "{{ d }}/t.tar", -C, "{{ d }}", parts]}}
    - {register: r_untar, unarchive: {src: "{{ d }}/t.tar", dest: "{{ d }}/parts", remote_src: true}}
    - {register: r_url, get_url: {url: "file://{{ d }}/whole", dest: "{{ d }}/got"}}
    - {register: r_uri, uri: {url: "http://127.0.0.1:1/", use_proxy: false}, ignore_errors: true}
    - {register: r_init, command: {argv: [git, init, -q, -b, main, "{{ d }}/repo"]}}
    - {register: r_git, git: {repo: "{{ d }}/repo", dest: "{{ d }}/clone", clone: false, update: false}, ignore_errors: true}
    - {register: r_getent, getent: {database: passwd, key: daemon}}
    - {register: r_user, user: {name: leasehand-nobody-has-this}, check_mode: true}
    - {register: r_group, group: {name: leasehand-nobody-has-this}, check_mode: true}
    - {register: r_known, known_hosts: {path: "{{ d }}/known", name: a.test, state: absent}, ignore_errors: true}
    - {register: r_wait, wait_for: {path: "{{ d }}/whole", search_regex: z}}
    - {register: r_stdin, command: {cmd: cat, stdin: "in\tput"}}
    - {register: r_exit, shell: "echo out; echo err >&2; exit 3", ignore_errors: true}
    - {register: r_big, shell: "seq 40000"}
    - register: r_process
      shell: "umask; pwd; id; ulimit -a; grep -E 'Sig(Ign|Blk)' /proc/self/status; env | cut -d= -f1 | sort; ls /proc/$$/fd"
    - {register: r_env, shell: 'echo "$A"; date +%Z', environment: {A: "it's $HOME", TZ: Asia/Tokyo}}
    - {register: r_after_env, shell: 'echo "$A"'}
    - {register: r_script, script: {cmd: hello.sh one}}
    - {register: r_raw, raw: echo raw}
    - {register: r_async, command: echo later, async: 20, poll: 1}
    - {register: r_delegate, shell: echo $LEASEHAND_HOST, delegate_to: h2}
    - {register: r_hidden, command: echo hidden, no_log: true}
    - {register: r_timeout, command: sleep 30, timeout: 2, ignore_errors: true}
    - {register: r_become, shell: "id; echo $HOME", become: true, become_user: daemon, when: as_root | bool}
    - {register: r_no_account, ping: {}, become: true, become_user: leasehand-nobody-has-this, ignore_errors: true}
    - {register: r_no_python, ping: {}, vars: {ansible_python_interpreter: /nonexistent/python3}, ignore_errors: true}
    - {register: r_gone, file: {path: "{{ d }}", state: absent}}
    - copy:
        dest: "{{ playbook_dir }}/results.json"
        content: "{{ dict(names | zip(query('vars', *names))) | to_json }}"
      vars: {names: "{{ query('varnames', '^r_') }}"}
